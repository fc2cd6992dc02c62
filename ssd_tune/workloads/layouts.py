"""The names that known layouts give to the parts of a row. To read another layout, add its names here.

Names are written as `plain_name` returns them, so `model_input` also stands for `modelInput`.
"""

import re

# Keys that hold the prompt.
CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns")  # OpenAI, ShareGPT, MT-Bench
TASK_KEYS = ("prompt", "instruction")  # HumanEval; Alpaca and Dolly
MAIN_KEYS = (*CONVERSATION_KEYS, *TASK_KEYS, "question", "query", "problem")  # GSM8K and OpenOrca; MATH
LOOSE_KEYS = ("input", "inputs", "text", "content", "message")  # these give way to `TASK_KEYS`
# These give way to `MAIN_KEYS`. `contents` is Gemini's, and `input_text` is Bedrock's.
RARE_KEYS = ("contents", "input_text", "prompt_text", "user_prompt", "user_message", "user_input")
PROMPT_KEYS = (*MAIN_KEYS, *LOOSE_KEYS, *RARE_KEYS)
# A log's own fields have these names too, so they are no prompt if a field at any depth may be one.
LOG_KEYS = ("message", "query")

# Keys that hold a whole request, as an object or as JSON text. They give way to a conversation or a task.
REQUEST_KEYS = (
    "body",  # OpenAI's batch files
    "params",  # Anthropic's
    "request",  # Gemini's and Vertex's, and gateway logs
    "model_input",  # Bedrock's
    "input_body_json",  # Bedrock's invocation logs
    "request_body",
    "payload",
    "kwargs",
)

# Keys of the list of rows, in a file that is one object.
LIST_KEYS = ("prompts", "questions", "requests", "data", "rows", "records", "items", "examples", "instances")

# Keys of the system message: Anthropic and Bedrock; OpenOrca; Gemini.
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction")
SYSTEM_KEYS_BESIDE = {"input": ("instructions",)}  # Responses

# Paths of the text that a task is about, which follows it: Alpaca; Dolly; Alpaca's seed tasks.
CONTEXT_PATHS = ("input", "context", "instances.0.input")

# Keys of a request's own decoding, with the field of `SamplingParams` that each gives.
DECODING_KEYS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "max_tokens")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "max_tokens"),
}
# Keys of an object that holds them: Gemini; Bedrock; TGI; vLLM and SGLang; OpenAI's client.
DECODING_HOLDERS = ("generation_config", "inference_config", "parameters", "sampling_params", "extra_body")

# Keys of the time at which a request arrived.
TIME_KEYS = (
    *("arrival_time", "start_time", "request_time", "timestamp", "ts", "time", "datetime"),
    *("created_at", "created"),
)

# Keys of the prompt's and the answer's lengths in a trace, which has no text.
LENGTH_KEYS = (
    ("context_tokens", "generated_tokens"),  # Azure
    ("contexttokens", "generatedtokens"),  # the same in one letter case
    ("input_length", "output_length"),  # Mooncake
    ("request_tokens", "response_tokens"),  # BurstGPT
)
TIMED_IN_MS = "input_length"

# Keys of a request's tools, output format and template variables. `options.py` reads each.
OPTION_KEYS = (
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "tool_config"),
    *("response_format", "text", "output_format", "output_config", "generation_config"),
    *("structured_outputs", "chat_template_kwargs", "extra_body", "reasoning_effort", "reasoning"),
)
TEXT_SETTINGS = re.compile(r"""\s*\{\s*["'](format|verbosity)["']\s*:""")  # a `text` of Responses
PARAMETERS_KEYS = ("parameters", "input_schema", "parameters_json_schema")

# Messages.
ROLE_KEYS = ("role", "from", "speaker", "sender", "author")
ANSWER_TYPES = ("ai", "assistant")  # LangChain gives a message's role as its `type`
CONTENT_KEYS = ("content", "value", "parts", "text", "message")
CALL_KEYS = ("tool_calls", "function_call")
CALL_ROLES = ("function_call", "tool_call")  # ShareGPT
CALL_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "id")
ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")
RESULT_KEYS = ("content", "output", "value", "response")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
REASONING_TEXT_KEYS = (*REASONING_KEYS, "reasoning_text", "content", "text", "summary")
ROLES = {
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("agent", "chatbot", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "function_response"), "tool"),
}

# Parts of a message, and items of Responses, by their `type` or else by one of their keys.
CALL_PARTS = ("tool_use", "tool_call", "function_call")
RESULT_PARTS = ("tool_result", "function_response", "function_call_output")
UNSEEN_PARTS = ("redacted_thinking", "cache_point")

# What is expected beside a prompt, so that it is neither taken for one nor named in a warning.
# A key whose last word is one of these holds an answer or a setting.
ANSWER_WORDS = frozenset(
    """answer answers response responses output outputs completion completions reply assistant solution
    solutions reference references target truth chosen rejected explanation rationale reasoning result test
    tests error usage headers agent format stop sequences choice signature""".split()  # noqa: SIM905
)
ANSWER_PREFIXES = ("response_", "output_", "answer_")
# A key whose last word is one of these holds an id, a time or a label, unless its value is a sentence.
LABEL_WORDS = frozenset(
    """id ids uuid uid guid key hash ref index ts time timestamp date datetime created updated at
    category categories type kind label labels tag tags topic subject domain source split dataset level
    difficulty lang language license name point version model provider user author role status reason stream
    method url uri path route endpoint operation host ip region env environment service tier object effort
    meta metadata config settings parameters params control identity""".split()  # noqa: SIM905
)
