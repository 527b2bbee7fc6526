"""One session for each customer, which keeps their running total."""


def write(ctx, order):
    ctx.state["total"] = ctx.state.get("total", 0) + order["price"]
    return f"receipt for order {order['id']}: {ctx.session} has spent {ctx.state['total']}"
