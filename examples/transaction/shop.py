"""Saves an order and sends its message as one: both happen, or neither does.

It needs the postgres extra: `pip install '.[postgres]'` in a checkout.
Run it as: DATABASE_URL=postgresql://localhost/shop python examples/transaction/shop.py
"""

import asyncio
import os
from pathlib import Path

import psycopg

from supervisord_lite.supervisor import Supervisor


class CardDeclined(Exception):
    pass


async def place_order(node, conn, customer, price):
    async with conn.transaction():
        async with node.transaction(conn):
            sql = "INSERT INTO orders (customer, price) VALUES (%s, %s) RETURNING id"
            [order] = await (await conn.execute(sql, [customer, price])).fetchone()
            run = await node.session("receipts", customer).send({"id": order, "price": price})
        if price > 100:
            raise CardDeclined  # rolls back the row and the message
    return run


async def main():
    async with (
        Supervisor.from_file(Path(__file__).with_name("supervisord-lite.toml")) as node,
        await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"], autocommit=True) as conn,
    ):
        await conn.execute(
            "CREATE TABLE IF NOT EXISTS orders (id serial, customer text, price int)"
        )
        for price in 30, 500, 12:
            try:
                run = await place_order(node, conn, "ada", price)
            except CardDeclined:
                print(f"declined {price}: no order and no message")
            else:
                async for event in node.session("receipts", "ada").events(run=run):
                    print(event.data)


if __name__ == "__main__":
    asyncio.run(main())
