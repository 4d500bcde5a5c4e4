"""The pure core: log items, inbox, coordinator and context builder. Nothing here does I/O."""
