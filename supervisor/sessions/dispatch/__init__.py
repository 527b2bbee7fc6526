"""Takes the runs that this node has claimed to worker processes, and reports on them.

machine.py has a claimed run's whole life as one table, and claimed_run.py performs the table's
actions. scheduler.py decides how many runs to claim and which process gets each. process.py turns a
process's reports and its death into events for its runs. recorder.py and steps.py turn an attempt's
reports into commands. logs.py and stacks.py collect a run's logs and stacks for operators.
"""
