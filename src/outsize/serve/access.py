"""Who may talk to the server: TLS, and the bearer token."""

import hmac
import ssl
import tempfile

from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.settings import Tls


def server_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # OpenSSL takes a key only from a file. This one is for our user alone, and brief.
        with tempfile.NamedTemporaryFile() as file:
            file.write(tls.key + b"\n" + tls.certificate)
            file.flush()
            context.load_cert_chain(file.name, password="")
        if tls.client_authority is not None:
            context.load_verify_locations(cadata=tls.client_authority.decode())
            context.verify_mode = ssl.CERT_REQUIRED
    except (ssl.SSLError, ValueError) as error:
        raise invalid(
            f"TLS needs PEM certificates, and the unencrypted key that matches: {error}"
        ) from None
    return context


def check_token(token: bytes | None, authorization: bytes) -> None:
    if token is None:
        return
    scheme, _, given = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token):
        raise ServingError(
            Code.UNAUTHENTICATED, 'the header "Authorization: Bearer TOKEN" is missing or wrong.'
        )
