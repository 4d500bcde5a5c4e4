"""Reading sessions without a worker: inspecting one, following one as it runs, and finding them by their labels."""
