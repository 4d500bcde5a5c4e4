"""What each provider's errors are taken to mean."""

import json

import pytest

from dawam.activities.llm.base import ProviderError
from dawam.activities.llm.failures import classify
from support.provider import Fail, Raw, Say, sse

OVERFLOW, OUTAGE, SETUP = ("overflow", None), ("transient", None), ("permanent", "setup")
CONTENT, REASONING, IMAGES, ORDER, CALL = (
    ("permanent", cause) for cause in ("content", "reasoning", "images", "order", "call")
)
TOO_LARGE = (
    "Request too large for gpt-4o in organization org-1 on tokens per min (TPM): Limit 30000, Requested 45000. The "
    "input or output tokens must be reduced in order to run successfully. Visit /account/rate-limits to learn more."
)

DOUBTFUL = ("permanent", "doubtful")

ABOUT_CONTENT = {
    OVERFLOW: [
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "Your request exceeded model token limit: 262144 (requested: 291351)",
        "invalid params, context window exceeds limit (2013)",
        "Prompt too long",
        "Prompt exceeds max length",
        "Range of input length should be [1, 30720]",
        "Input length 9000 exceeds the maximum allowed input length of 8192 tokens.",
        "prompt token count of 9000 exceeds the limit of 8192",
        "litellm.ContextWindowExceededError: Context Window exceeded for given call",
        "Please reduce the length of the messages or completion.",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
        "the request exceeds the available context size, try increasing it",
        "'max_tokens' is too large: 900. This model's maximum context length is 999 and you sent 500 input tokens",
        "`inputs` tokens + `max_new_tokens` must be <= 4096",
        "max_tokens must be at least 1, got -53.",
        TOO_LARGE,
    ],
    REASONING: [
        "The encrypted content gAAA could not be verified.",
        "messages.1.content.0: Invalid `signature` in `thinking` block",
        "The signature is bound to a different conversation",
        "Function call is missing a thought_signature in functionCall parts.",
        "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.",
        "Invalid 'messages[2].tool_calls[0].id': string too long. Expected a string with maximum length 40",
        "Item with id 'rs_0a1' not found.",
        "'messages.2' : for 'role:assistant' property 'reasoning' is unsupported",
    ],
    ("permanent", "documents"): [
        "Invalid value: 'file'. Supported values are: 'text' and 'image_url'.",
        "messages[0]: unknown variant `file`, expected `text`",
        "messages.0.content.1.pdf.source.base64.data: The PDF specified was not valid.",
        "A maximum of 100 PDF pages may be provided.",
        "Could not process PDF",
        "Unknown part type: file",
        "Invalid value: file. Supported values are: 'text','image_url','video_url' and 'video'.",
        ".messages[1]: file must have a file_id or file_data",
        "The file you uploaded is badly formatted or corrupted. Please fix the file and try again.",
        "This model does not support file content types.",
    ],
    IMAGES: [
        "No endpoints found that support image input",
        "image input is not supported - hint: you may need to provide the mmproj",
        "messages[3]: unknown variant `image_url`, expected `text`",
        "llama-3 is not a multimodal model",
        "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum",
        "At most 1 image(s) may be provided in one prompt.",
    ],
    ORDER: [
        "Unexpected role 'user' after role 'tool'",
        "Conversation roles must alternate user/assistant/user/assistant/...",
        "deepseek-reasoner does not support successive user or assistant messages",
        "Please ensure that function call turn comes immediately after a user turn or after a function response turn.",
    ],
    CALL: ["error parsing tool call: raw='{', err=unexpected end of JSON input"],
}


def meaning(error):
    return error.kind, error.cause


@pytest.mark.parametrize("status", [400, 404, 422, 500, None])
def test_known_words_about_content_decide_under_any_status(status):
    for expected, messages in ABOUT_CONTENT.items():
        for message in messages:
            assert meaning(classify({"error": {"message": message}}, status)) == expected, message


@pytest.mark.parametrize(
    ("status", "message", "expected"),
    [
        *((status, "Something odd", CONTENT) for status in (400, 404, 415, 422, 501)),
        *((status, "Something odd", SETUP) for status in (401, 402, 405, 407)),
        (403, "Your input was flagged", DOUBTFUL),
        (403, "Forbidden", SETUP),
        (400, "Invalid model input: it does not fit", CONTENT),
        (400, "This needs 9100 tokens including max_tokens", DOUBTFUL),
        *((status, "Something odd", ("transient", "doubtful")) for status in (429, 502, 504)),
        (502, "Bad Gateway", OUTAGE),
        *((status, "Something odd", OUTAGE) for status in (408, 503, 529)),
        *((status, "Something odd", ("transient", "content")) for status in (500, None)),
        (413, "Something odd", ("overflow", "content")),
        (413, "Rate limit on tokens per minute: Limit 6000, Requested 9000", ("overflow", "content")),
        (429, TOO_LARGE, OVERFLOW),
        (429, "This would exceed your rate limit. Reduce the prompt length, or try again later", OUTAGE),
        (429, "Too many tokens", ("transient", "doubtful")),
        (400, "ThrottlingException: Too many tokens, please wait before trying again.", OUTAGE),
        (500, "The model is overloaded", OUTAGE),
        (503, "llama-3.2-vision is not ready", OUTAGE),
        (401, "This key does not support image input", SETUP),
        (400, "API key not valid. Please pass a valid API key.", SETUP),
        (400, "Your credit balance is too low", SETUP),
        (429, "Rate limit exceeded: free-models-per-day", SETUP),
        (400, "x/y is not a valid model ID", SETUP),
        (400, "Model Not Exist", SETUP),
        (404, "The model `gpt-image-9` does not exist or you do not have access to it.", SETUP),
        (404, "models/gemini-9 is not found for API version v1main", SETUP),
        (404, "model: claude-9", SETUP),
        (500, 'model "x" not found, try pulling it first', SETUP),
        *((404, message, SETUP) for message in ("", "Not Found", "404 page not found", "Invalid URL (POST /v1/x)")),
        (400, "max_tokens: 64000 > 32000, which is the maximum allowed number of output tokens", DOUBTFUL),
        (400, "max_tokens is greater than the context length", DOUBTFUL),
        (400, "Unsupported value: 'temperature' does not support 0.2 with this model.", DOUBTFUL),
        (400, "reasoning_effort: Input should be 'low', 'medium' or 'high'", DOUBTFUL),
        (400, "This model does not support effort level 'xhigh'.", DOUBTFUL),
        (400, "Bad body: {'messages': [], 'max_tokens': 5}", CONTENT),
    ],
)
def test_only_what_content_can_cause_points_to_content(status, message, expected):
    assert meaning(classify({"error": {"message": message, "type": None}}, status)) == expected


@pytest.mark.parametrize(
    ("expected", "codes"),
    [
        (CONTENT, "invalid_prompt bio_policy cyber_policy misalignment_policy_violation invalid_request"),
        (SETUP, "data_residency_mismatch session_budget_exceeded billing_not_active authentication_error"),
        (SETUP, "api_key_spend_limit_exceeded model_not_found"),
        (IMAGES, "invalid_image invalid_image_format invalid_base64_image invalid_image_url image_too_large"),
        (IMAGES, "image_too_small image_parse_error image_content_policy_violation invalid_image_mode"),
        (IMAGES, "image_file_too_large unsupported_image_media_type empty_image_file failed_to_download_image"),
        (IMAGES, "image_file_not_found"),
        (REASONING, "invalid_encrypted_content"),
        (OUTAGE, "rate_limit_exceeded server_is_overloaded flex_unavailable vector_store_timeout"),
        (("transient", "content"), "server_error never_seen"),
    ],
)
def test_code_inside_a_stream_decides(expected, codes):
    for code in codes.split():
        assert meaning(classify({"code": code, "message": "No"})) == expected, code


@pytest.mark.parametrize(("quota", "expected", "wait"), [("PerMinute", OUTAGE, 45.8), ("PerDay", SETUP, None)])
def test_gemini_is_waited_for_unless_the_quota_is_the_days(quota, expected, wait):
    details = [
        {"@type": "google.rpc.QuotaFailure", "violations": [{"quotaId": f"GenerateRequests{quota}PerProject-Free"}]},
        {"@type": "google.rpc.RetryInfo", "retryDelay": "45.8s"},
    ]
    message = "You exceeded your current quota, please check your plan and billing details."
    error = classify(json.dumps([{"error": {"code": 429, "message": message, "details": details}}]), 429)
    assert (meaning(error), error.retry_after) == (expected, wait)


BAD_CALL = {"error": {"message": "Failed", "code": "tool_use_failed", "failed_generation": "<function=Bash{ls"}}


@pytest.mark.parametrize(
    ("reply", "expected", "words"),
    [
        (Raw(json.dumps(BAD_CALL), 400, "application/json"), CALL, "The call was: <function=Bash{ls (HTTP 400)"),
        (Raw(sse(BAD_CALL)), CALL, "The call was: <function=Bash{ls"),
        (Say(finish="function_call_filter: MALFORMED_FUNCTION_CALL"), CALL, "malformed_function_call"),
        (Say(finish="model_context_window_exceeded"), OVERFLOW, "context_window"),
        (Fail(404, "No endpoints found that support image input"), IMAGES, "image input (HTTP 404)"),
        (Raw("<html>Gone</html>", 404, "text/html"), SETUP, "DAWAM_CHAT_BASE_URL"),
        (Raw("<html>Sign in</html>", 200, "text/html"), SETUP, "no event stream"),
        (Fail(503, "No", headers={"x-should-retry": "false"}), SETUP, "HTTP 503"),
    ],
)
async def test_cause_comes_out_of_the_adapter(server, ask, reply, expected, words):
    server.script = [reply]
    with pytest.raises(ProviderError) as caught:
        await ask("chat:m")
    assert meaning(caught.value) == expected
    assert words in str(caught.value)
