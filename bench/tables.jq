# Functions that turn results into Markdown tables.

def grouped: round | tostring | gsub("(?<digit>\\d)(?=(\\d{3})+$)"; "\(.digit),");
def places($count):
  pow(10; $count) as $unit | . * $unit | round | "\(. / $unit | floor).\(. % $unit + $unit | tostring[1:])";
def median(figure): map(figure) | sort | .[length / 2 | floor];
def named($name): map(select(.name == $name));
def rate: median(.msgs_per_sec);

# Gives the distinct values of a field, in the order in which they first come.
def each(field): reduce (.[] | field) as $value ([]; if index([$value]) then . else . + [$value] end) | .[];

def row: "| \(map(tostring) | join(" | ")) |";
def table($head; rows): ($head | row), "|\($head | map("---|") | add)", (rows | row);
