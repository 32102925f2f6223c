//! Exact arithmetic on JSON numbers. Floats would make two long numbers that differ compare as
//! equal.

use std::cmp::Ordering;

/// A decimal number: the digits of `whole` and then `fraction`, times ten to the `exponent`. The
/// digits neither start nor end with a zero, and zero has none, so each number has one sequence of
/// digits.
#[derive(Clone, Copy)]
pub struct Number<'a> {
    is_negative: bool,
    whole: &'a [u8],
    fraction: &'a [u8],
    exponent: i64,
}

/// A positive number that others can be divided by without big integers.
pub struct Divisor {
    digits: u128,
    exponent: i64,
}

impl<'a> Number<'a> {
    /// Parses `text`, which must be a JSON number that passes [`Self::is_in_range`].
    pub fn new(text: &'a str) -> Self {
        let (mantissa, exponent) = split_exponent(text);
        let (is_negative, mantissa) = match mantissa.as_bytes() {
            [b'-', rest @ ..] => (true, rest),
            all => (false, all),
        };
        let (mut whole, mut fraction) = match mantissa.iter().position(|byte| *byte == b'.') {
            Some(point) => (&mantissa[..point], &mantissa[point + 1..]),
            None => (mantissa, &[][..]),
        };
        while let [rest @ .., b'0'] = fraction {
            fraction = rest;
        }
        let mut exponent = i64::from(exponent.unwrap_or(0)) - fraction.len() as i64;
        if whole == b"0" {
            whole = &[];
            while let [b'0', rest @ ..] = fraction {
                fraction = rest;
            }
        }
        while let ([rest @ .., b'0'], []) = (whole, fraction) {
            whole = rest;
            exponent += 1;
        }
        if whole.is_empty() && fraction.is_empty() {
            return Self { is_negative: false, whole, fraction, exponent: 0 };
        }
        Self { is_negative, whole, fraction, exponent }
    }

    pub fn is_in_range(text: &str) -> bool {
        split_exponent(text).1.is_some()
    }

    pub fn is_integer(self) -> bool {
        self.exponent >= 0
    }

    pub fn compare(self, other: Self) -> Ordering {
        let magnitude = |number: Self| number.digit_count() as i64 + number.exponent;
        self.sign().cmp(&other.sign()).then_with(|| {
            let by_size = magnitude(self).cmp(&magnitude(other));
            let by_size = by_size.then_with(|| self.digits().cmp(other.digits()));
            if self.is_negative { by_size.reverse() } else { by_size }
        })
    }

    /// Returns the number as a divisor, if it is positive and has at most [`Divisor::MAX_DIGITS`]
    /// digits.
    pub fn as_divisor(self) -> Option<Divisor> {
        (self.sign() > 0 && self.digit_count() <= Divisor::MAX_DIGITS).then(|| Divisor {
            digits: self.digits().fold(0, |sum, digit| sum * 10 + u128::from(digit - b'0')),
            exponent: self.exponent,
        })
    }

    pub fn is_multiple_of(self, divisor: &Divisor) -> bool {
        let Ok(zeros) = usize::try_from(self.exponent - divisor.exponent) else {
            return self.sign() == 0;
        };
        let digits = self.digits().chain(std::iter::repeat_n(b'0', zeros.min(divisor.bits())));
        let append =
            |rest: u128, digit: u8| (rest * 10 + u128::from(digit - b'0')) % divisor.digits;
        digits.fold(0, append) == 0
    }

    /// Appends the number's canonical form. Equal numbers write equal bytes.
    pub fn write_canonical(self, out: &mut Vec<u8>) {
        out.push(if self.is_negative { b'-' } else { b'+' });
        out.extend_from_slice(self.whole);
        out.extend_from_slice(self.fraction);
        out.push(b'e');
        out.extend_from_slice(&self.exponent.to_le_bytes());
    }

    fn sign(self) -> i8 {
        if self.is_negative { -1 } else { (self.digit_count() > 0).into() }
    }

    fn digit_count(self) -> usize {
        self.whole.len() + self.fraction.len()
    }

    fn digits(self) -> impl Iterator<Item = u8> {
        self.whole.iter().chain(self.fraction).copied()
    }
}

impl Divisor {
    /// The most digits of a divisor. Ten times a remainder has to fit in 128 bits.
    pub const MAX_DIGITS: usize = 37;

    /// Returns an upper bound on the twos or fives among the divisor's factors. More trailing zeros
    /// than this make no difference to whether a number is a multiple.
    pub fn bits(&self) -> usize {
        self.digits.ilog2() as usize
    }
}

/// Splits a number into its mantissa and its exponent. The exponent is `None` if it does not fit in
/// an `i32`.
fn split_exponent(text: &str) -> (&str, Option<i32>) {
    match text.bytes().position(|byte| matches!(byte, b'e' | b'E')) {
        Some(at) => (&text[..at], text[at + 1..].parse().ok()),
        None => (text, Some(0)),
    }
}
