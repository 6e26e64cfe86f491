"""Describes an agent's work with OpenTelemetry's own GenAI library, and exports it where the environment says."""

import sys

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.util.genai import types
from opentelemetry.util.genai.handler import TelemetryHandler

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
genai = TelemetryHandler(tracer_provider=provider)
history = [types.InputMessage(role="user", parts=[types.TextPart(content=sys.argv[1])])]


def ask(*parts):
    with genai.inference("lab", request_model="lab") as inference:
        inference.system_instruction = [types.TextPart(content="Stay in scope.")]
        inference.input_messages = list(history)
        inference.output_messages = [types.OutputMessage(role="assistant", parts=list(parts), finish_reason="stop")]
        inference.input_tokens, inference.output_tokens = 30, 4
    history.append(types.InputMessage(role="assistant", parts=list(parts)))


arguments = {"command": "id"}
ask(types.ReasoningPart(content="Who am I?"), types.ToolCallRequestPart(id="c1", name="sh", arguments=arguments))
with genai.tool("sh", tool_call_id="c1") as tool:
    tool.arguments, tool.tool_result = arguments, "root"
history.append(types.InputMessage(role="tool", parts=[types.ToolCallResponsePart(id="c1", response="root")]))
ask(types.TextPart(content="Done."))
provider.shutdown()
