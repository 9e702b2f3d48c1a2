"""What becomes of records: outputs and rejections."""

EVALUATE = """
    import types

    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    def throw(error):
        raise error

    def circular():
        record = {}
        record["self"] = record
        return record

    @weir.operator
    def evaluate(record):
        return eval(record["code"])

    evaluate.serve()
"""


def evaluate(program, *codes):
    return program.process(*({"code": code} for code in codes))


def test_an_operator_emits_none_one_or_many(start):
    expected = {
        "None": [],
        "[]": [],
        "{}": [{}],
        "{'é': '☃', 'n': 2**63, 'x': 0.1 + 0.2}": [{"é": "☃", "n": 2**63, "x": 0.1 + 0.2}],
        "[{'n': 1}, {'n': 2}]": [{"n": 1}, {"n": 2}],
        "({'n': n} for n in range(2))": [{"n": 0}, {"n": 1}],
    }
    assert evaluate(start(EVALUATE), *expected) == list(expected.values())


def test_a_generator_may_reuse_its_record(start):
    program = start("""
        @weir.operator
        def repeat(record):
            for record["n"] in range(2):
                yield record

        repeat.serve()
    """)
    assert program.process({}) == [[{"n": 0}, {"n": 1}]]


def test_an_operator_sees_its_settings_and_the_sender(start):
    source = """
        @weir.operator
        def label(record, sender, *, settings):
            return {"sender": sender, **settings}

        label.serve()
    """
    program = start(source, settings={"a-b": [1]})
    assert program.process({}, sender="left") == [[{"sender": "left", "a-b": [1]}]]
    assert program.process({}, sender="right") == [[{"sender": "right", "a-b": [1]}]]


def test_an_exception_rejects_its_record_alone(start):
    expected = {
        "throw(weir.Reject('too hot'))": "too hot",
        "throw(weir.Reject())": "rejected",
        "record['absent']": "KeyError: 'absent'",
        "throw(ValueError())": "ValueError",
        "throw(Unprintable())": "Unprintable",
        "throw(weir.Reject(chr(0xD800)))": "\\ud800",
        "throw(weir.Reject('☃' * 10**6))": "☃" * 333,
        "({} if n == 0 else throw(TypeError('late')) for n in range(2))": "TypeError: late",
        "{'alive': True}": [{"alive": True}],
    }
    assert evaluate(start(EVALUATE), *expected) == list(expected.values())


def test_output_that_is_not_a_json_object_is_rejected(start):
    expected = {
        "{'x': float('nan')}": "the output is not JSON: Out of range float",
        "{'x': [float('inf')]}": "the output is not JSON: Out of range float",
        "{'x': {1}}": "the output is not JSON: Object of type set",
        "{(1, 2): 3}": "the output is not JSON: keys must be",
        "{'x': chr(0xD800)}": "the output is not JSON: 'utf-8' codec",
        "circular()": "the output is not JSON: Circular reference",
        "0": "an output record must be a dict, not int",
        "''": "an output record must be a dict, not str",
        "[{}, None]": "an output record must be a dict, not NoneType",
        "types.MappingProxyType({})": "an output record must be a dict, not mappingproxy",
    }
    reasons = evaluate(start(EVALUATE), *expected)
    for reason, beginning in zip(reasons, expected.values(), strict=True):
        assert reason[: len(beginning)] == beginning


def test_input_that_is_not_a_json_object_is_rejected(start):
    broken, array = start(EVALUATE).process("{", "[]")
    assert broken.startswith("the input is not JSON: ")
    assert array == "the input is not a JSON object"


def test_only_the_first_tracebacks_are_logged(start):
    program = start(EVALUATE)
    evaluate(program, "throw(weir.Reject('meant'))")
    assert program.log() == ""
    evaluate(program, *["1 / 0"] * 20)
    assert program.log().count("Traceback") == 5
    assert program.log().count("No more tracebacks") == 1


def test_the_largest_request_may_grow_fivefold(start):
    record = {"code": "[record] * 5", "padding": "x" * 3020}
    assert start(EVALUATE).process(*[record] * 1024) == [[record] * 5] * 1024


def test_output_beyond_the_response_limit_is_rejected(start):
    large = "[{'x': 'é' * (1 << 18)}] * 20"
    endless = "iter(lambda: {'x': 'x' * 10_000}, None)"
    first, second, third, small = evaluate(start(EVALUATE), large, large, endless, "{}")
    assert first == [{"x": "é" * (1 << 18)}] * 20
    assert second == third == "the output does not fit in the 16 MiB that a batch may produce"
    assert small == [{}]


def test_a_full_response_has_room_for_its_rejections(start):
    filler = "{'x': 'x' * (1 << 18)}"
    refusal = "throw(weir.Reject('x' * 5000))"
    results = evaluate(start(EVALUATE), *[filler] * 64, *[refusal] * 960)
    assert results[0] == [{"x": "x" * (1 << 18)}]
    assert "does not fit" in results[63]
    assert results[64:] == ["x" * 1000] * 960
