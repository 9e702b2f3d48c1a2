from dataclasses import dataclass

import weir


@dataclass
class Settings:
    seconds: float


@weir.keyed(settings=Settings)
def silence(record: weir.Record, key: weir.Key, settings: Settings) -> weir.Record:
    key.state["n"] = key.state.get("n", 0) + 1
    key.set_timer(settings.seconds)
    return {**record, "n": key.state["n"]}


@silence.on_timer
def report(key: weir.Key) -> weir.Record:
    count = key.state["n"]
    key.forget()
    return {"sensor": key.value, "silent": True, "n": count}


silence.serve()
