"""Each dialect's level of reasoning reaches gpt-oss's prompt."""

import pytest

from tests.server.harness import BODIES
from tests.text.test_channels import OSS, model


@pytest.mark.parametrize(("effort", "known"), [("low", "low"), ("max", "high")])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"])
def test_an_effort_reaches_the_prompt(http, backend, path, effort, known):
    fields = {
        "/v1/chat/completions": {"reasoning_effort": effort},
        "/v1/responses": {"reasoning": {"effort": effort}},
        "/v1/messages": {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}},
        "/api/chat": {"think": effort},
    }
    assert http.post(path, json=BODIES[path] | fields[path]).status_code == 200
    prompt = model(OSS).tokenizer.decode(model(OSS).preprocessor.prepare(backend.requests[-1]).prompt)
    assert f"\nReasoning: {known}\n" in prompt and prompt.endswith("<|start|>assistant")
