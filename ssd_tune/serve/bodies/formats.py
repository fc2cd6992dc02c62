"""The fields that ask for structured output: OpenAI's `response_format` and vLLM's `structured_outputs`."""

from typing import Any, ClassVar

from pydantic import Field

from ssd_runtime.chat import from_response_format
from ssd_runtime.structured_outputs import VLLM_BACKEND_KEYS, StructuredOutputsParams
from ssd_tune.serve.bodies.parsing import NoOpValues, RequestObject
from ssd_tune.serve.errors import ApiError


class StructuredOutputs(RequestObject):
    """vLLM's `structured_outputs`. `StructuredOutputsParams` checks the values."""

    ignored = VLLM_BACKEND_KEYS
    no_op_values: ClassVar[NoOpValues] = {
        "disable_additional_properties": (False,),
        "json_object": (False,),
        "disable_any_whitespace": (False,),
    }

    json_schema: Any = Field(None, alias="json")  # pydantic's models have a method of that name
    json_object: Any = None
    regex: Any = None
    choice: Any = None
    grammar: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: Any = False


class FormatFields(RequestObject):
    response_format: Any = None
    structured_outputs: StructuredOutputs | None = None

    @property
    def grammar_field(self) -> str:
        """The field to blame for a grammar that does not compile."""
        return "structured_outputs" if self._has_structured_outputs else "response_format"

    def output_format(self) -> StructuredOutputsParams | None:
        form = from_response_format(self.response_format)
        if not self._has_structured_outputs:
            return form
        if form is not None:
            raise ApiError(400, "Give response_format or structured_outputs, not both.", "response_format")
        given = dict(self.structured_outputs or ())
        return StructuredOutputsParams(json=given.pop("json_schema"), **given)

    @property
    def _has_structured_outputs(self) -> bool:
        return bool(self.structured_outputs and self.structured_outputs.model_fields_set)
