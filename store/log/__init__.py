"""Reading, copying and removing logs, whose parts are in the blob store and in Temporal."""
