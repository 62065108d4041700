"""Calls a model four times at once, and prints each answer."""
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai

# Both take their keys from the environment.
gpt = openai.OpenAI(base_url="https://api.test/v1", max_retries=0)
claude = anthropic.Anthropic(base_url="https://api.test", max_retries=0)
chat, messages = gpt.chat.completions, claude.messages


def question(name: str) -> dict:
    return {"model": name, "max_tokens": 100, "messages": [{"role": "user", "content": "?"}]}


def openai_whole() -> str:
    return chat.create(**question("openai-whole")).choices[0].message.content


def openai_stream() -> str:
    return "".join(chunk.choices[0].delta.content for chunk in chat.create(**question("openai-stream"), stream=True))


def anthropic_whole() -> str:
    return messages.create(**question("anthropic-whole")).content[0].text


def anthropic_stream() -> str:
    with messages.stream(**question("anthropic-stream")) as stream:
        return "".join(stream.text_stream)


with ThreadPoolExecutor(4) as pool:
    for call in [pool.submit(f) for f in (openai_whole, openai_stream, anthropic_whole, anthropic_stream)]:
        print(call.result())
