"""`strata-jax serve`: the HTTP server."""

import logging
import os

from strata_jax.cli import session
from strata_jax.cli.flags import Given, chosen
from strata_jax.errors import StrataError
from strata_jax.server import access
from strata_jax.server.options import ServerOptions

logger = logging.getLogger(__name__)


def run(given: Given) -> None:
    options = ServerOptions.of(**{"api_key": os.environ.get("STRATA_API_KEY") or None} | chosen(given, ServerOptions))
    sampling = session.reply_options(given)
    with access.listen(options) as listener:  # before loading, so that a port in use is a quick refusal
        try:
            from strata_jax.server.running import Server
        except ModuleNotFoundError as error:
            raise StrataError(f"the server needs {error.name}: pip install 'strata-jax[server]'") from error
        with session.loaded(given) as engine:
            server = Server(engine, options, sampling, session.template_variables(given))
            logger.info("compiling what requests need")
            engine.warm_up(time_drafts=False)
            server.serve_on(listener)
