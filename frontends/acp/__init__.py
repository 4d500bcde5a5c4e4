"""An agent for editors that speak the Agent Client Protocol (ACP).

agent.py          ACP's methods
conversation.py   one open session: it turns prompts into inputs, and decides when a prompt ends
content.py        a prompt's blocks on their way in, and files on their way out
updates.py        turns log items and live text into ACP's updates
permissions.py    asks the editor about held calls
refusals.py       whether a prompt that the model refused can be dropped
"""
