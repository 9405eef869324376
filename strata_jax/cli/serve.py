"""`strata-jax serve`: the HTTP server."""

import contextlib
import json
import logging
import os
from typing import Any

from strata_jax.cli import session
from strata_jax.cli.flags import Given, chosen
from strata_jax.engine.engine import Engine
from strata_jax.errors import StrataError
from strata_jax.server import access
from strata_jax.server.memory import making_lasting_objects
from strata_jax.server.options import DEFAULT_BATCH, RESERVED_VARIABLES, ServerOptions
from strata_jax.text.template_files import TemplateSources, read_template_file

logger = logging.getLogger(__name__)


def _template_variables(given: Given) -> dict[str, Any]:
    try:
        variables = json.loads(given.get("template_variables", "{}"))
    except ValueError as error:
        raise StrataError(f"--template-variables is not valid JSON: {error}") from error
    if not isinstance(variables, dict):
        raise StrataError('--template-variables must be a JSON object, such as {"preserve_thinking": true}')
    if taken := variables.keys() & RESERVED_VARIABLES:
        raise StrataError(f"--template-variables cannot set {min(taken)}")
    return variables


def _template_sources(given: Given) -> TemplateSources | None:
    try:
        return read_template_file(given["chat_template"]) if "chat_template" in given else None
    except StrataError as error:
        raise StrataError(f"--chat-template: {error}") from error


def _set_up_template(engine: Engine, sources: TemplateSources | None, variables: dict[str, Any]) -> None:
    if sources is not None:
        engine.template = engine.template.with_source(*sources)
    if engine.template.picture_limits is None:
        logger.info("the model takes no pictures, as %s", engine.template.why_no_encoder)
    for name in variables:
        if not engine.template.mentions(name):
            logger.warning("the chat template has no variable %s, so that setting has no effect", name)


def run(given: Given) -> None:
    try:
        _serve(given)
    except KeyboardInterrupt:  # or SIGTERM, which `main` turns into one
        logger.info("stopped while loading")


def _serve(given: Given) -> None:
    given = {"batch": DEFAULT_BATCH} | given
    options = ServerOptions.of(**{"api_key": os.environ.get("STRATA_API_KEY") or None} | chosen(given, ServerOptions))
    sampling = session.reply_options(given)
    variables = _template_variables(given) | session.template_variables(given)
    template_sources = _template_sources(given)
    with access.listen(options) as listener:  # before loading, so that a port in use is a quick refusal
        try:
            from strata_jax.server import while_loading
            from strata_jax.server.running import Server
        except ModuleNotFoundError as error:
            raise StrataError(f"the server needs {error.name}: pip install 'strata-jax[server]'") from error
        with contextlib.ExitStack() as stack:
            with making_lasting_objects(), while_loading.answering(listener, options) as loading:
                logger.info("%s/health shows the progress of loading", access.url_of(listener))
                engine = stack.enter_context(session.loaded(given))
                _set_up_template(engine, template_sources, variables)
                server = Server(engine, options, sampling, variables)
                logger.info("compiling what requests need")
                loading.stage = "compiling"
                engine.warm_up(time_drafts=False)
            server.serve_on(listener)
