"""The tenants, and the agent that serves their customers.

`Shop` stands in for your own back end. Its orders are made up, and are kept in memory.
"""

from dataclasses import dataclass, field

from jianmu.swarm import BudgetSpec, SwarmRole, ToolContext, tool


@dataclass
class Shop:
    name: str
    orders: dict[str, dict]
    refunds: dict[str, dict] = field(default_factory=dict)
    """By idempotency key, as a payment service keeps them."""

    def order(self, order_id):
        if order_id not in self.orders:
            raise LookupError(f"{self.name} has no order {order_id}.")
        refunded = sum(r["cents"] for r in self.refunds.values() if r["order_id"] == order_id)
        return {**self.orders[order_id], "refunded_cents": refunded}

    def refund(self, order_id, cents, key):
        if key not in self.refunds:
            order = self.order(order_id)
            if not 0 < cents <= (left := order["cents"] - order["refunded_cents"]):
                raise ValueError(f"The refund must be above 0 and at most {left} cents.")
            self.refunds[key] = {"order_id": order_id, "cents": cents}
        return self.refunds[key]


def sample_shops():
    return {
        "teas": Shop("The tea shop", {"A1": {"item": "teapot", "cents": 3400}}),
        "bikes": Shop("The bike shop", {"B7": {"item": "bell", "cents": 900}}),
    }


@tool(retry_safe=True)
async def look_up_order(order_id: str, ctx: ToolContext) -> dict:
    """Give an order's item, its price and what has been refunded."""
    return ctx.deps.order(order_id)


@tool(needs_approval=True, retry_safe=True)
async def refund(order_id: str, cents: int, ctx: ToolContext) -> dict:
    """Refund all or part of an order. A member of staff has to agree first."""
    return ctx.deps.refund(order_id, cents, ctx.idempotency_key)


support = SwarmRole(
    "support",
    system_prompt="You are a shop's support agent. Look an order up before you speak about it.",
    tools=[look_up_order, refund],
    runtime_tool_names=[],
    constraints=BudgetSpec(max_tokens=200_000),
)
