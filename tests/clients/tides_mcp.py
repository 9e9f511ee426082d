"""An MCP server with one tool, on standard input and output."""

import json
import sys

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


def result_of(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "harbour", "version": "1"}}
        return about | {"protocolVersion": params["protocolVersion"]}
    if method == "tools/list":
        tide = {"name": "tide", "description": "The tide at a port", "inputSchema": PORT}
        return {"tools": [tide | {"annotations": {"readOnlyHint": True}}]}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"High water in {params['arguments']['port']} is at 06:12."}]}
    return {}


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = result_of(message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
