"""Squares a number twice: python square.py run --num 3"""

from hpcflow import Automation, Input, Output, Step


class Square(Step):
    num = Input(int)
    squared = Output(int)

    def execute(self) -> None:
        self.squared = self.num**2


class Main(Step):
    """Raise a number to the fourth power."""

    num = Input(int, description="The number to start from.")

    def execute(self) -> None:
        square1 = Square("Square1", num=self.num)
        square2 = Square("Square2", num=square1.squared)  # a promise: this line does not wait
        print(f"Result is {square2.squared}.")  # this one does


if __name__ == "__main__":
    Automation(Main).run()
