"""How each format writes its calls, for the grammar that holds strict tools to their schemas."""

from jaxllm.frontend.grammars.strict_calls import CallShape, Tags
from jaxllm.frontend.tools import tagged_calls as tags

_OBJECT = '~{~"name"~:~"NAME"~,~"arguments"~:~ARGUMENTS~'
HERMES = (CallShape(tags.OPENER, _OBJECT + "}", f"~{tags.CLOSER}"),)
# No marker need come first, so only a tool's name tells a call from other JSON.
LLAMA_JSON = (CallShape('"name": "NAME"', '~,~"parameters"~:~ARGUMENTS~}'),)
MISTRAL = (
    CallShape("[TOOL_CALLS]", _OBJECT + "}", "~]", "~,", start="~["),
    CallShape("[TOOL_CALLS]", _OBJECT + ',~"id"~:~"SERIAL"~}', "~]", "~,", start="~["),
    CallShape("[TOOL_CALLS]", "NAME[CALL_ID]SERIAL[ARGS]ARGUMENTS"),
    CallShape("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS"),
    CallShape("[TOOL_CALLS]", "NAMEARGUMENTS"),
)

_GLM_KEY = "~<arg_key>KEY</arg_key>~<arg_value>"
_GLM = Tags(_GLM_KEY, _GLM_KEY, "</arg_value>")
GLM = (CallShape(tags.OPENER, "NAMEARGUMENTS", f"~{tags.CLOSER}", tags=_GLM),)

_QWEN = Tags("~<parameter=KEY>\n", "~<parameter=KEY>\n", "\n</parameter>")
QWEN_XML = (CallShape(tags.FUNCTION, "NAME>ARGUMENTS~</function>", tags=_QWEN),)

_MINIMAX = Tags('~<parameter name="KEY">', '~<parameter name="KEY">', "</parameter>")
MINIMAX = (CallShape(tags.MINIMAX_INVOKE, '"NAME">ARGUMENTS~</invoke>', tags=_MINIMAX),)

_DSML_KEY = f'~<{tags.DSML}parameter name="KEY" string='
_DSML = Tags(f'{_DSML_KEY}"true">', f'{_DSML_KEY}"false">', f"</{tags.DSML}parameter>")
DSML = (CallShape('invoke name="', f'NAME">ARGUMENTS~</{tags.DSML}invoke>', tags=_DSML),)
