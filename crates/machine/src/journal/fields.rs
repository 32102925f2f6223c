//! Encodes and decodes the numbers, texts, times and tagged fields that records are made of.

use millpond_core::internal::*;
use millpond_core::{Limit, Timestamp};

/// The bit that is added to a record's tag if tagged fields follow the tag.
pub const HAS_FIELDS: u8 = 128;

/// The error for a record that passed its checksum, but that this release cannot read.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

pub type Decoded<T> = Result<T, Malformed>;

/// The byte that stands in place of a tag after the last field.
const END_OF_FIELDS: u8 = 0;

pub struct Writer<'a>(pub &'a mut Vec<u8>);

impl Writer<'_> {
    #[inline]
    pub fn byte(&mut self, byte: u8) -> &mut Self {
        self.0.push(byte);
        self
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Writes an unsigned number as LEB128.
    #[inline]
    pub fn number(&mut self, number: impl Into<u64>) -> &mut Self {
        let mut number = number.into();
        while number >= 0x80 {
            self.byte(number as u8 | 0x80);
            number >>= 7;
        }
        self.byte(number as u8)
    }

    #[inline]
    pub fn text(&mut self, text: &str) -> &mut Self {
        self.number(text.len() as u64).bytes(text.as_bytes())
    }

    #[inline]
    pub fn time(&mut self, time: Timestamp) -> &mut Self {
        self.bytes(&time.to_bytes())
    }

    /// Writes an optional limit as one number: 0 for none, 1 for unlimited, or else the bound plus
    /// 2.
    #[inline]
    pub fn limit<T>(&mut self, limit: Option<Limit<T>>, number: fn(T) -> u64) -> &mut Self {
        self.number(limit.map_or(0, |limit| limit.finite().map_or(1, |bound| number(bound) + 2)))
    }

    /// Writes a tagged field. The field carries its length, so that a reader can skip one that it
    /// does not know.
    pub fn field(&mut self, tag: u8, write: impl FnOnce(&mut Writer)) -> &mut Self {
        // The length is known only afterwards, and nearly always fits the one byte left for it.
        let start = self.byte(tag).byte(0).0.len();
        write(self);
        match u8::try_from(self.0.len() - start) {
            Ok(length @ ..0x80) => self.0[start - 1] = length,
            _ => {
                let value = self.0.split_off(start);
                self.0.pop();
                self.number(value.len() as u64).bytes(&value);
            }
        }
        self
    }

    pub fn end_fields(&mut self) -> &mut Self {
        self.byte(END_OF_FIELDS)
    }
}

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Malformed)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    pub fn byte(&mut self) -> Decoded<u8> {
        self.array().map(|[byte]| byte)
    }

    #[inline(always)]
    pub fn number(&mut self) -> Decoded<u64> {
        let mut number = 0;
        // A number takes nine bytes at most. That gives 63 bits, so adding two numbers cannot
        // overflow.
        for shift in (0..63).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(Malformed)
    }

    /// Reads a number that has to fit in 32 bits.
    #[inline(always)]
    pub fn small(&mut self) -> Decoded<u32> {
        self.number()?.try_into().or(Err(Malformed))
    }

    #[inline(always)]
    pub fn text(&mut self) -> Decoded<&'a str> {
        let len = self.small()? as usize;
        if len == 0 {
            return Ok("");
        }
        std::str::from_utf8(self.0.split_off(..len).ok_or(Malformed)?).or(Err(Malformed))
    }

    #[inline(always)]
    pub fn optional_text(&mut self) -> Decoded<Option<&'a str>> {
        Ok(Some(self.text()?).filter(|text| !text.is_empty()))
    }

    #[inline]
    pub fn time(&mut self) -> Decoded<Timestamp> {
        self.array().map(Timestamp::from_bytes)
    }

    #[inline(always)]
    pub fn limit<T>(&mut self, bound: fn(u64) -> T) -> Decoded<Option<Limit<T>>> {
        Ok(match self.number()? {
            0 => None,
            1 => Some(Limit::Unlimited),
            number => Some(Limit::Finite(bound(number - 2))),
        })
    }

    pub fn rest_as_text(&mut self) -> Decoded<&'a str> {
        std::str::from_utf8(std::mem::take(&mut self.0)).or(Err(Malformed))
    }

    /// Calls `read` with the tag and the value of each tagged field.
    pub fn fields(&mut self, mut read: impl FnMut(u8, Self) -> Decoded<()>) -> Decoded<()> {
        loop {
            let tag = self.byte()?;
            if tag == END_OF_FIELDS {
                return Ok(());
            }
            let length = self.small()? as usize;
            read(tag, Self(self.0.split_off(..length).ok_or(Malformed)?))?;
        }
    }
}
