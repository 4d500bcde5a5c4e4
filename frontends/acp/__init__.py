"""An agent for editors that speak ACP. It translates prompts to inputs and items to updates, and keeps no rules."""
