"""The schema of a pydantic model, with the rules that pydantic checks but leaves out of it."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from canter.text.schema.formats import AFTER_SCHEME, DATE, LOCAL_TIME


class Exact(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """pydantic allows any string beside the number, though only a number can be held to bounds."""
        number = next(form for form in super().decimal_schema(schema)["anyOf"] if form["type"] == "number")
        most, places = schema.get("max_digits"), schema.get("decimal_places")
        bounded = number.keys() > {"type"}
        if most is None and places is None:
            text = {"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]+)?$"}
            finite = {"type": "number", "minimum": -1e15, "maximum": 1e15}  # pydantic reads it through a float
            return number if bounded else {"anyOf": [finite, text]}
        places = most // 2 if places is None else places
        digits = {"multipleOf": 10**-places}
        if most is not None:
            digits |= {"exclusiveMinimum": -(10 ** (most - places)), "exclusiveMaximum": 10 ** (most - places)}
        return {"allOf": [number, digits]}

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_schemes(super().url_schema(schema), schema)

    def multi_host_url_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_schemes(super().multi_host_url_schema(schema), schema)

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": f"^{DATE}T{LOCAL_TIME}$"}
        return super().datetime_schema(schema)

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        written = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            written["propertyNames"] = {"pattern": "^(0|-?[1-9][0-9]*)$"}
        return written


def _with_schemes(written: JsonSchemaValue, schema: Any) -> JsonSchemaValue:
    schemes = [scheme.replace("+", r"\+") for scheme in schema.get("allowed_schemes") or () if scheme != "file"]
    if not schemes:
        return written
    rules = {keyword: value for keyword, value in written.items() if keyword != "format"}
    return rules | {"pattern": f"^({'|'.join(schemes)}){AFTER_SCHEME}$"}
