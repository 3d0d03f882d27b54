"""From a policy and a log to an estimate, its interval and its grade of evidence."""
