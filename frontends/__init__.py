"""The front ends, through which people and programs use sessions.

    cli/    the `dawam` command
    web/    the HTTP API, AG-UI, Vercel's AI SDK and the web page, which `dawam serve` starts
    acp/    the agent for editors, which `dawam acp` starts

A front end turns what its user does into inputs, and shows the log. It reaches sessions through `Client` and
`dawam.local`. Import-linter enforces that, and pyproject.toml lists the exceptions.
"""
