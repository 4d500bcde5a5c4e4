"""The front ends: the `dawam` command, HTTP and ACP. Each reaches sessions through the client."""
