"""Buyers in several processes share one stock, first without a lock and then with one.

python python/examples/flash_sale.py
python python/examples/flash_sale.py redis://127.0.0.1
"""

import argparse
import contextlib
import functools
import sqlite3
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import fencepost

PROCESSES = 4


def sell_one(db: sqlite3.Connection) -> bool:
    (items,) = db.execute("SELECT items FROM stock").fetchall()[0]
    if items == 0:
        return False
    time.sleep(0.001)  # The payment.
    db.execute("UPDATE stock SET items = ?", (items - 1,))
    return True


def sell_out(store: str, database: Path, with_lock: bool, _seller: int) -> int:
    sold = 0
    with fencepost.Client(store) as client, connect(database) as db:
        while True:
            if with_lock:
                # The transaction is inside the lock, so it commits before the next buyer reads.
                with client.mutex("flash-sale/stock").lock(timeout=60) as held, db:
                    held.fence(db)  # The database refuses a holder that has been overtaken.
                    is_sold = sell_one(db)
            else:
                with db:
                    is_sold = sell_one(db)
            if not is_sold:
                return sold
            sold += 1


def connect(database: Path) -> contextlib.closing[sqlite3.Connection]:
    db = sqlite3.connect(database, timeout=60)
    db.execute("PRAGMA synchronous = OFF")
    return contextlib.closing(db)


def main() -> None:
    parser = argparse.ArgumentParser(description="Sells a stock without and with a lock.")
    parser.add_argument("store", nargs="?", default="local:", help="where the lock is kept")
    parser.add_argument("--stock", type=int, default=200, help="items for sale")
    options = parser.parse_args()
    if options.stock < 0:
        parser.error("--stock cannot be negative")

    for with_lock in False, True:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(PROCESSES) as sellers:
            database = Path(folder, "shop.db")
            with connect(database) as db, db:
                db.execute("CREATE TABLE stock AS SELECT ? AS items", (options.stock,))
            sell = functools.partial(sell_out, options.store, database, with_lock)
            sold = sum(sellers.map(sell, range(PROCESSES)))
        print(f"{'with' if with_lock else 'without'} a lock: sold {sold} of {options.stock}")


if __name__ == "__main__":
    main()
