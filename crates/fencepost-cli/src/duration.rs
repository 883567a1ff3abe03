//! Durations as people type them.

use std::time::Duration;

use humantime::DurationError;

const FORMS: &str = "write 500ms, 2s, 1h 30m, or seconds such as 2.5";

/// The error does not repeat the text, which the caller shows if that is safe.
pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.starts_with('-') {
        return Err("a duration cannot be negative".to_owned());
    }
    if let Ok(seconds) = text.parse() {
        return Duration::try_from_secs_f64(seconds).map_err(|_| format!("out of range; {FORMS}"));
    }
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("M could be minutes or months; write m or months".to_owned());
    }
    // humantime panics on a sum that only just overflows, so it gets one term at a time.
    terms(&text.to_lowercase()).try_fold(Duration::ZERO, |sum, term| {
        match humantime::parse_duration(term).map(|term| sum.checked_add(term)) {
            Ok(Some(sum)) => Ok(sum),
            Ok(None) | Err(DurationError::NumberOverflow) => Err(format!("out of range; {FORMS}")),
            Err(_) => Err(format!("not a duration; {FORMS}")),
        }
    })
}

/// For `--for`. The library would refuse it only once the lock had been waited for.
pub(crate) fn parse_hold(text: &str) -> Result<Duration, String> {
    let duration = parse(text)?;
    let is_allowed =
        (Duration::from_millis(500)..=Duration::from_secs(24 * 3600)).contains(&duration);
    if is_allowed { Ok(duration) } else { Err("it must be from 500ms to 24h".to_owned()) }
}

/// In whole seconds and as one word, such as `2m14s`.
pub(crate) fn rounded(duration: Duration) -> String {
    humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string().replace(' ', "")
}

/// Cuts before each number that follows a unit.
fn terms(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest?;
        let unit = text.find(char::is_alphabetic).unwrap_or(text.len());
        let next = text[unit..].find(|c: char| c.is_ascii_digit()).map(|offset| unit + offset);
        rest = next.map(|next| &text[next..]);
        Some(&text[..next.unwrap_or(text.len())])
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use testkit::seeded;

    #[test]
    fn every_way_to_write_it_gives_the_same_duration() {
        for text in ["90", "90.0", " 90s\r\n", "90 s", "1m 30s", "1m30s", "1.5m", "90S", "90000ms"]
        {
            assert_eq!(parse(text), Ok(Duration::from_secs(90)), "{text:?}");
        }
        assert_eq!(parse(".5"), Ok(Duration::from_millis(500)));
    }

    #[test]
    fn a_bad_duration_gets_its_cause() {
        for (text, cause) in [
            ("", "not a duration"),
            ("2,5", "not a duration"),
            ("soon", "not a duration"),
            ("-1", "negative"),
            ("inf", "out of range"),
            ("nan", "out of range"),
            ("99999999999999999999999h", "out of range"),
            ("18446744073709551615s 1000ms", "out of range"),
            ("5M", "minutes or months"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn terms_add_up(hours: u16, minutes: u16, millis: u32, gap in " ?") {
            let seconds = 3600 * u64::from(hours) + 60 * u64::from(minutes);
            let sum = Duration::from_secs(seconds) + Duration::from_millis(millis.into());
            let text = format!("{hours}{gap}h{gap}{minutes}min {millis}{gap}MS");
            prop_assert_eq!(parse(&text), Ok(sum));
        }

        #[test]
        fn what_doctor_prints_is_read_back(seconds in 0..86_400_u64, nanos in 0..1_000_000_000_u32) {
            let duration = Duration::new(seconds, nanos);
            prop_assert_eq!(parse(&humantime::format_duration(duration).to_string()), Ok(duration));
        }

        #[test]
        fn no_text_panics(
            text in r"((18446744073709551615|1000|0|[0-9]{1,22})(\.[0-9]{0,22})? ?(s|ms|ns|µs|y|İ|\PC)? ?){0,3}",
        ) {
            let _ = parse(&text);
        }
    }
}
