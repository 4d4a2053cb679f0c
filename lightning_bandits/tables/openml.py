"""Downloading a data set from OpenML, once.

scikit-learn's `fetch_openml` is not used because its requests have no timeout.
"""

import csv
import json
import re
import shutil
from hashlib import file_digest
from http.client import HTTPException
from io import TextIOWrapper
from tempfile import TemporaryFile
from typing import NamedTuple, TextIO
from urllib.request import urlopen

import pandas as pd

from lightning_bandits.errors import BanditError
from lightning_bandits.io.files import cache_folder, replacing

SITE = "https://www.openml.org"
TIMEOUT_SECONDS = 30.0
_ATTRIBUTE = re.compile(r"""@attribute\s+('[^']*'|"[^"]*"|\S+)\s+(.*)""", re.IGNORECASE)


class Listing(NamedTuple):
    """A data set's number at OpenML, and the shape that it must have."""

    id: int
    rows: int
    features: int
    classes: int


def fetch(listing: Listing, target: str) -> pd.DataFrame:
    """The data set, with its labels in the column `target`. Only one of the right shape is cached."""
    cached = cache_folder() / "openml" / f"{listing.id}.parquet"
    if not cached.exists():
        frame = _download(listing.id, target)
        found = (len(frame), frame.shape[1] - 1, frame[target].nunique())
        if found != listing[1:]:
            raise BanditError(f"its rows, features and classes number {found}, not {listing[1:]}.")
        with replacing(cached) as scratch:
            frame.to_parquet(scratch)
    try:
        return pd.read_parquet(cached)
    except (OSError, ValueError) as error:
        raise BanditError(f"the cached copy is damaged; delete {cached}.") from error


def _download(id: int, target: str) -> pd.DataFrame:
    try:
        with urlopen(f"{SITE}/api/v1/json/data/{id}", timeout=TIMEOUT_SECONDS) as reply:
            about = json.load(reply)["data_set_description"]
        if not about["url"].startswith(("https://", f"{SITE}/")):
            raise ValueError("the file's address is not a secure one")
        with TemporaryFile() as arff, urlopen(about["url"], timeout=TIMEOUT_SECONDS) as reply:
            shutil.copyfileobj(reply, arff)
            arff.seek(0)
            if file_digest(arff, "md5").hexdigest() != about["md5_checksum"]:
                raise ValueError("the download is incomplete or damaged")
            arff.seek(0)
            frame = _read_arff(TextIOWrapper(arff, "utf-8"))
        ignored = about.get("ignore_attribute", [])
        unwanted = [about.get("row_id_attribute"), *([ignored] if isinstance(ignored, str) else ignored)]
        labels = frame.pop(about["default_target_attribute"])
        return frame.drop(columns=unwanted, errors="ignore").assign(**{target: labels})
    except (OSError, HTTPException) as error:
        raise BanditError(f"{getattr(error, 'reason', error)}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise BanditError(f"its reply was not as expected ({error}).") from error


def _read_arff(text: TextIO) -> pd.DataFrame:
    """Categories keep the order of the header, which the paper's integer codes follow."""
    types: dict[str, object] = {}
    while (line := text.readline()) and not line.lower().startswith("@data"):
        if attribute := _ATTRIBUTE.match(line.strip()):
            name, kind = attribute[1].strip("'\""), attribute[2]
            if kind.startswith("{"):
                levels = next(csv.reader([kind.strip("{}")], quotechar="'", skipinitialspace=True))
                types[name] = pd.CategoricalDtype([level.strip() for level in levels])
            else:
                types[name] = "str" if kind.lower() == "string" else float
    return pd.read_csv(
        text,
        names=list(types),
        dtype=types,
        quotechar="'",
        comment="%",
        skipinitialspace=True,
        na_values=["?"],
        keep_default_na=False,
    )
