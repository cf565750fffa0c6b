"""Exact evaluation on the true model: values, best responses, gaps and regret."""
