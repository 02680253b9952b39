"""The kinds of job, one to a file. Each is a subclass of `jobs.task.Task`."""
