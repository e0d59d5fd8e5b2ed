"""Why a handshake failed, said of the peer. It holds no name or address, so a caller may be told."""

import re

# By a part of OpenSSL's reason or message. The first that fits is used.
_WORDS = {
    "CERTIFICATE_REQUIRED": "it asks for a client certificate",
    "ALERT_CERTIFICATE_EXPIRED": "it says that our certificate has expired",
    "ALERT_UNKNOWN_CA": "it does not trust the issuer of our certificate",
    r"ALERT_\w*CERTIFICATE": "it refused our certificate",
    "ALERT_HANDSHAKE_FAILURE": "it refused the handshake, and may ask for a client certificate",
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it presented no certificate",
    "certificate has expired": "its certificate has expired",
    "certificate is not yet valid": "its certificate is not valid yet",
    "mismatch": "its certificate is for another name",
    "certificate purpose": "its certificate is not meant for that end of a connection",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not from an authority that we trust",
    "UNSUPPORTED_PROTOCOL|PROTOCOL_VERSION|VERSION_TOO_LOW": "it speaks neither TLS 1.2 nor TLS 1.3",
    "WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE": "it does not speak TLS",
    "NO_SHARED_": "it has no cipher in common with us",
}


def in_words(error: OSError | str) -> str:
    """Empty if there is nothing plainer to say than OpenSSL does."""
    text = str(error)
    return next((words for pattern, words in _WORDS.items() if re.search(pattern, text)), "")
