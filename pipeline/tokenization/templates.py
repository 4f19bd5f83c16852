"""The chat templates that we supply."""

_CALLS = (
    "{% for call in message.tool_calls or [] %}"
    "{{ ('\\n' if message.content or not loop.first else '') + '<tool_call>' }}"
    "{{ call.function | tojson }}{{ '</tool_call>' }}"
    "{% endfor %}"
)
_REASONING = "{% if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>\\n' }}{% endif %}"
_BODY = _REASONING + "{{ message.content }}" + _CALLS

CHATML = (
    "{% if tools %}{{ '<|im_start|>system\\nTools: ' }}{{ tools | tojson }}{{ '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' }}" + _BODY + "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Only the assistant's turns end in EOS: to a base model it also means that an unrelated document follows.
PLAIN = (
    "{% if tools %}{{ 'Tools: ' }}{{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ': ' }}"
    + _BODY
    + "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)

NONE = "{% for message in messages %}{{ message.content }}{% endfor %}"

# For a model with an encoder: the conversation so far, then the response, each closed by EOS and holding no other.
# A lone question goes in bare, as such models are trained to read it.
TWO_PARTS = (
    "{% set answered = not add_generation_prompt and messages[-1].role == 'assistant' %}"
    "{% if tools %}{{ 'Tools: ' }}{{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in (messages[:-1] if answered else messages) %}"
    "{{ message.role | capitalize + ': ' if loop.length > 1 else '' }}" + _BODY + "{{ '' if loop.last else '\\n\\n' }}"
    "{% endfor %}{{ eos_token }}"
    "{% for message in (messages[-1:] if answered else []) %}" + _BODY + "{{ eos_token }}{% endfor %}"
)

SUPPLIED = {"chatml": CHATML, "plain": PLAIN, "none": NONE}
CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
