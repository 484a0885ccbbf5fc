"""GET /v1/models, and one model of that list."""

import reprlib

from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.errors import HttpError
from jaxllm.server.service import Service


def listing(service: Service, *, created: int) -> Json:
    config, names = service.client.config, service.model_names
    parents = {
        (module.name, module.path): module.base_model_name
        for module in service.options.lora_modules
        if module.base_model_name in names
    }

    def card(name: str, root: str, parent: str | None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "jaxllm",
            "root": root,
            "parent": parent,
            "max_model_len": config.max_model_len,
            "permission": [],
        }

    cards = [card(name, config.options.model, None) for name in names]
    for name, source in service.client.adapters.list():
        cards.append(card(name, source, parents.get((name, source), names[0])))
    return {"object": "list", "data": cards}


def named(service: Service, name: str, *, created: int) -> Json:
    for card in listing(service, created=created)["data"]:
        if card["id"] == name:
            return card
    message = f"The model {reprlib.repr(name)} does not exist. GET /v1/models lists those that do."
    raise HttpError(404, message, param="model")
