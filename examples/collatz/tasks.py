def is_even(number):
    return number % 2 == 0


def halve(number):
    return number // 2


def triple_and_add_one(number):
    return 3 * number + 1


def extend(sequence, number):
    return [*sequence, number]


def is_one(number):
    return number == 1
