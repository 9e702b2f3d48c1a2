"""The figures that the two papers print, in percent. None is read off a chart."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Claim:
    """A reduction, with the qualifier that the text gives it. An increase is negative."""

    percent: float
    qualifier: str = ""

    def __str__(self) -> str:
        return f"{self.qualifier}{self.percent:g}"


# Section 4.2 of Veith et al. (ICPP 2019), by the weights of latency, WAN, money and downtime.
# The text gives one figure for its three algorithms, and none for the weights of Figure 8.
_FROM_EITHER_START: dict[tuple[float, ...], dict[str, Claim]] = {
    # Section 4.2.1, on Figure 4.
    (0.33, 0.33, 0.33, 0): {"latency": Claim(15), "wan": Claim(65), "money": Claim(70)},
    # Section 4.2.3, on Figure 6.
    (0.25, 0.25, 0.25, 0.25): {
        "latency": Claim(45, ">"),
        "wan": Claim(45, ">"),
        "money": Claim(45, ">"),
        "downtime": Claim(30, "≈"),
    },
    # Section 4.2.3, on Figure 7.
    (0.7, 0.1, 0.1, 0.1): {
        "latency": Claim(50, ">"),
        "wan": Claim(50, ">"),
        "money": Claim(45, "≈"),
        "downtime": Claim(30, ">"),
    },
}
# Section 4.2.1 tells the two graphs of Figure 3 apart, and its caption names cloud-only first.
PLACEMENT: dict[str, dict[tuple[float, ...], dict[str, Claim]]] = {
    "cloud-only": {
        (1, 0, 0, 0): {"latency": Claim(20, "≈"), "wan": Claim(50, ">"), "money": Claim(15)},
        **_FROM_EITHER_START,
    },
    "tcep": {(1, 0, 0, 0): {"money": Claim(-15, "<")}, **_FROM_EITHER_START},
}
# Section 4.2.2, on Figure 5: how much less downtime there is from cloud-only than from TCEP.
DOWNTIME_FROM_CLOUD = Claim(40, ">")


@dataclass(frozen=True)
class Table:
    """One of the tables in chapter IV of Shahid (2023), under Weir's names for its strategies."""

    number: int
    by_strategy: dict[str, tuple[float, ...]]


# Violations under the static load, for low, medium and high priority.
BY_PRIORITY = {
    "fifo": Table(
        2,
        {
            "vrebalance": (3.6, 4.3, 2.1),
            "hill-climb:200": (15.11, 24.63, 28.71),
            "hill-climb:50": (25.45, 19.84, 23.32),
            "static:400": (29.96, 26.78, 17.79),
            "static:4000": (28.67, 25.46, 29.21),
        },
    ),
    "micro-batch:10": Table(
        3,
        {
            "vrebalance": (8.6, 3.4, 0),
            "hill-climb:200": (28.76, 16.24, 0),
            "hill-climb:50": (34.43, 22.32, 0),
            "static:400": (48.36, 21.63, 0),
            "static:4000": (54.59, 25.41, 0),
        },
    ),
}
# How much less BO violates than each baseline, while it explores and while it exploits.
IMPROVEMENT = {
    "fifo": Table(
        4,
        {
            "hill-climb:200": (60.1, 59.28),
            "hill-climb:50": (60.48, 59.18),
            "static:400": (64, 58.24),
            "static:4000": (72.4, 70.8),
        },
    ),
    "micro-batch:10": Table(
        5,
        {
            "hill-climb:200": (53.6, 52.28),
            "hill-climb:50": (53.1, 52.28),
            "static:400": (55, 53.24),
            "static:4000": (66.4, 65.8),
        },
    ),
}
APPLICATIONS = "ETL-city", "ETL-taxi", "PRED-city", "PRED-taxi"
# Violations of each application under the dynamic load. BO's are those while it explores.
BY_APPLICATION = {
    "fifo": Table(
        6,
        {
            "vrebalance": (10.93, 8, 7.9, 8),
            "hill-climb:200": (68.45, 3, 3.5, 3),
            "hill-climb:50": (68.61, 2, 2.2, 2),
            "static:400": (74.53, 1.8, 1.5, 1.1),
            "static:4000": (83.34, 1.9, 1.7, 1.5),
        },
    ),
    "micro-batch:10": Table(
        7,
        {
            "vrebalance": (14.91, 7.4, 6.6, 8.9),
            "hill-climb:200": (68.11, 2.7, 3.5, 3.6),
            "hill-climb:50": (67.61, 1.45, 1.9, 2.8),
            "static:400": (69.59, 1.31, 1.5, 1.7),
            "static:4000": (80.91, 1.87, 1.7, 2.7),
        },
    ),
}
# From the text on Tables 6 and 7: BO's most violations with the priority scheduler.
MOST_LATE = {"low": 8.5, "medium": 3, "high": 0}
# From the text on batch sizes: how much less BO violates with batches of 10 than of 100.
# It finds no violations of high priority with either size.
SMALL_BATCHES = {"low": Claim(55, "≈"), "medium": Claim(30, "≈")}
