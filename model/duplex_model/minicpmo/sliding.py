"""Carries out an eviction from a call's context (SPEC 6)."""

from duplex_model.minicpmo.cache.context import Context, Eviction
from duplex_model.minicpmo.runtime.llm import Turn
from duplex_model.minicpmo.runtime.stages import Job


async def slide(job: Job, context: Context, eviction: Eviction) -> None:
    if context.owed:
        await job.feed(context.pages, context.offset, context.owed)
        context.owed = ()
    turned = context.prompt.pool.new()
    try:
        await job.run(job.runtime.llm, Turn(context.prompt, turned, context.prompt_position(eviction)))
        context.evict(eviction, turned)
    finally:
        turned.clear()
