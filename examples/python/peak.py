import weir


@weir.operator
def peak(record: weir.Record, state: dict[str, float]) -> weir.Record:
    state[record["sensor"]] = max(record["value"], state.get(record["sensor"], float("-inf")))
    return {**record, "peak": state[record["sensor"]]}


peak.serve()
