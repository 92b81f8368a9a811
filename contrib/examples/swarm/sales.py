"""The scout's and the analyst's tools. The figures in sales.csv are made up."""

import csv
import statistics
from pathlib import Path


def find_sales(product: str, shop: str) -> dict[str, int]:
    """Give the units of a product that a shop sold in each month.

    Args:
        product: The product, such as "rye".
        shop: The shop, such as "harbour".
    """
    with Path(__file__).with_name("sales.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    wanted = (product.lower(), shop.lower())
    found = {row["month"]: int(row["units"]) for row in rows if _series(row) == wanted}
    if not found:
        # The model reads this error, and can correct its call.
        raise LookupError(f"There are figures only for {sorted(set(map(_series, rows)))}.")
    return found


def _series(row):
    return row["product"], row["shop"]


def trend(values: list[float]) -> dict[str, float]:
    """Give the mean of a series, and the slope of the straight line that fits it best.

    Args:
        values: Two or more values, oldest first.
    """
    slope = statistics.linear_regression(range(len(values)), values).slope
    return {"mean": round(statistics.fmean(values), 2), "change_per_period": round(slope, 2)}
