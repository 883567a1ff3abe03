//! Keeps other people's text from acting on a terminal, and passwords from being shown.

/// The text with its control and invisible characters spelled out, as in `\n` and `\u{1b}`.
pub(crate) fn escaped(text: &str) -> String {
    escape(text, |text, hidden| text.extend(hidden.escape_debug()))
}

/// A word from the command line, fit to repeat. It may be a store URL in the wrong place.
pub(crate) fn redacted(word: &str) -> String {
    if may_hold_password(word) {
        return "<hidden, as it may hold a password>".to_owned();
    }
    escaped(word)
}

pub(crate) fn may_hold_password(word: &str) -> bool {
    let has_credentials = word.split_once(':').is_some_and(|(_, rest)| rest.contains('@'));
    has_credentials || word.to_lowercase().contains("password=")
}

pub(crate) fn quoted(word: &str) -> String {
    format!("\"{}\"", redacted(word))
}

pub(crate) fn escape(text: &str, spell_out: impl Fn(&mut String, char)) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_hidden(character) {
            spell_out(&mut escaped, character);
        } else {
            escaped.push(character);
        }
    }
    escaped
}

fn is_hidden(character: char) -> bool {
    if character.is_ascii() {
        return character.is_ascii_control();
    }
    // After a letter, the standard library leaves accents and vowel signs as they are.
    format!("a{character}").escape_debug().count() > 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_be_seen_is_spelled_out() {
        let readable = "it's \"cafe\u{301}\" 库存 हिंदी C:\\";
        assert_eq!(escaped(readable), readable);
        assert_eq!(escaped("\x1b[2J\t\n\x7f\u{9b}\u{202e}"), r"\u{1b}[2J\t\n\u{7f}\u{9b}\u{202e}");
    }
}
