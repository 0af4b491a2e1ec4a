"""The bundled data."""

from pathlib import Path

FLIGHTS = Path(__file__).parent / "flights.parquet"
