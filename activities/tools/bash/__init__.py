"""Running commands: the executors of Bash, BashOutput and BashInput."""
