//! Splits a list into items. They are bytes and not text, since a file's name can be any bytes.

use encoding_rs::Encoding;
use millpond_core::text::bytes_without_bom;

use crate::decode::decode;

/// Returns the lines of a list, without blank ones. The bytes stay as they are, unless a byte order
/// mark says that the list is text.
pub fn lines_as_items(list: &[u8]) -> Result<Vec<Vec<u8>>, &'static str> {
    let text = Encoding::for_bom(list).map(|_| decode(list)).transpose()?;
    let list = text.as_ref().map_or(list, String::as_bytes);
    if list.contains(&0) {
        return Err("it has a NUL byte; give -0 if it is from `find -print0`, or save it as UTF-8");
    }
    // Any line can begin with a byte order mark, since files get concatenated.
    let lines = list.split(|byte| matches!(byte, b'\n' | b'\r')).map(bytes_without_bom);
    Ok(lines.filter(|line| !line.trim_ascii().is_empty()).map(Into::into).collect())
}

/// Returns the items between NUL bytes, exactly as they are, without empty ones.
pub fn nul_separated_items(list: &[u8]) -> Result<Vec<Vec<u8>>, &'static str> {
    if !list.contains(&0) && list.contains(&b'\n') {
        return Err("it has lines, and no NUL byte; leave out -0, or use `find -print0`");
    }
    Ok(list.split(|byte| *byte == 0).filter(|item| !item.is_empty()).map(Into::into).collect())
}
