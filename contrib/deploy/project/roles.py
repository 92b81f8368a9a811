import socket

from jianmu_core import role


@role
async def greeter(profile, state, ctx):
    machine = await ctx.effect(socket.gethostname, retry_safe=True)
    return {"output": f"Hello, {profile.task}, from {machine}."}
