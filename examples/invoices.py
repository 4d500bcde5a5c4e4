"""An invoice assistant over SQLite. In this folder, with DAWAM_MODEL and its key set:

dawam run --tools invoices:TOOLS "Send a reminder to the customer whose invoice is overdue"
"""

import sqlite3
from contextlib import closing

from pydantic import PositiveInt

from dawam import ToolContext, ToolError, tool

SAMPLE = """
CREATE TABLE IF NOT EXISTS invoices (number INTEGER PRIMARY KEY, customer TEXT, cents INTEGER, due TEXT, paid INTEGER);
CREATE TABLE IF NOT EXISTS reminders (id TEXT PRIMARY KEY, invoice INTEGER, message TEXT);
INSERT OR IGNORE INTO invoices VALUES (7, 'Acme', 12000, '2025-01-31', 1), (8, 'Globex', 45000, '2025-02-28', 0);
"""


def query(context: ToolContext, sql: str, *values: object) -> list[dict[str, object]]:
    with closing(sqlite3.connect(context.workspace / "invoices.db")) as database, database:
        database.executescript(SAMPLE)
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(sql, values)]


@tool(retry_safe=True)
def get_invoice(number: PositiveInt, context: ToolContext) -> object:
    """Look up one invoice."""
    return query(context, "SELECT * FROM invoices WHERE number = ?", number) or f"There is no invoice {number}."


@tool(retry_safe=True)
def find_overdue_invoice(context: ToolContext) -> object:
    """Find the unpaid invoice that is longest overdue."""
    sql = "SELECT * FROM invoices WHERE NOT paid AND due < date('now') ORDER BY due LIMIT 1"
    return query(context, sql) or "No invoice is overdue."


@tool(needs_approval=True, retry_safe=True)
def send_reminder(number: PositiveInt, message: str, context: ToolContext) -> str:
    """Queue a payment reminder for the customer of an unpaid invoice."""
    if not query(context, "SELECT 1 FROM invoices WHERE number = ? AND NOT paid", number):
        raise ToolError(f"there is no unpaid invoice {number}")
    # The operation's id is the same on every attempt, which is what makes a retry safe.
    query(context, "INSERT OR IGNORE INTO reminders VALUES (?, ?, ?)", context.operation_id, number, message)
    return f"The reminder for invoice {number} is queued."


TOOLS = [get_invoice, find_overdue_invoice, send_reminder]
