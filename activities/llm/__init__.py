"""Asking a model: the Ask activity, and the adapters that speak each provider's protocol.

activity.py         The Ask activity, which builds one request from the log and returns the reply as an item.
attempt.py          Retries, and how attempts are counted.
live_request.py     Sending an attempt's text on the live channel, and hearing of a cancel.
partial_replies.py  Ending a request that is interrupted, and keeping its text.
requests.py         Building a request, which showing one and backtests do too. images.py loads its images.
prices.py           What a request costs, and how large a prompt may be.

base.py             The `Adapter` protocol, which an application can implement too.
providers.py        The built-in providers. Add a new one here.
http.py             The built-in adapter. It uses pool.py, proxies.py and events.py.
wire.py             What the protocols share. They are anthropic.py, responses.py and chat/, and do no I/O.
call_ids.py         The ids under which tool calls are sent back.
failures.py         Classifying a provider's error, by the patterns in wordings.py.
"""
