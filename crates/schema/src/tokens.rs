//! Splits JSON into tokens. The text is already known to be valid, so this only has to find where
//! each token ends.

use std::ops::Range;

pub enum Token {
    /// The start of an array or an object.
    Open,
    CloseArray,
    CloseObject,
    /// A string. The range includes the quotes.
    String {
        range: Range<usize>,
        has_escapes: bool,
    },
    /// A number, `true`, `false` or `null`.
    Word(Range<usize>),
}

pub struct Tokens<'t> {
    json: &'t [u8],
    at: usize,
}

impl<'t> Tokens<'t> {
    pub fn new(valid_json: &'t str) -> Self {
        Self { json: valid_json.as_bytes(), at: 0 }
    }
}

impl Iterator for Tokens<'_> {
    type Item = Token;

    #[inline(always)]
    fn next(&mut self) -> Option<Token> {
        while matches!(self.json.get(self.at)?, b',' | b':' | ..=b' ') {
            self.at += 1;
        }
        let start = self.at;
        self.at += 1;
        Some(match self.json[start] {
            b'[' | b'{' => Token::Open,
            b']' => Token::CloseArray,
            b'}' => Token::CloseObject,
            b'"' => {
                let mut has_escapes = false;
                while self.json[self.at] != b'"' {
                    if self.json[self.at] == b'\\' {
                        has_escapes = true;
                        self.at += 1;
                    }
                    self.at += 1;
                }
                self.at += 1;
                Token::String { range: start..self.at, has_escapes }
            }
            _ => {
                while !matches!(self.json.get(self.at), None | Some(b',' | b']' | b'}' | ..=b' ')) {
                    self.at += 1;
                }
                Token::Word(start..self.at)
            }
        })
    }
}
