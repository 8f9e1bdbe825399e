"""A chat model behind an OpenAI-compatible server, such as Ollama, llama.cpp or vLLM."""

from duplex_model.cascade.llm.remote.model import RemoteChatModel

__all__ = ["RemoteChatModel"]
