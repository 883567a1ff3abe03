//! What one client tells another about that client's tickets.

use std::collections::BTreeMap;

use crate::base::ticket::TicketId;
use crate::base::token::Token;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    /// A committed state of the queue was seen in which the ticket holds.
    Granted(Token),
    Evicted,
}

/// Notices by client and serial.
#[derive(Debug, Default)]
pub(super) struct Notices(BTreeMap<u64, Vec<(u64, Notice)>>);

impl Notices {
    pub(super) fn add(&mut self, id: TicketId, notice: Notice) {
        self.0.entry(id.client).or_default().push((id.serial, notice));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// A message is words of the form `SERIAL=TOKEN` or `SERIAL=gone`, with spaces between.
#[cfg(any(feature = "postgres", all(feature = "local", unix)))]
pub(super) mod message {
    use super::{Notice, Notices};
    use crate::store::sql::dialect::joined;
    #[cfg(feature = "postgres")]
    use crate::store::sql::handover::Secret;

    /// Under the limit of a datagram on macOS, and of a `NOTIFY`.
    pub(in crate::store::sql) const MAX_BYTES: usize = 2000;
    const MAX_WORD_BYTES: usize = 41;

    /// Each message, with the client that it is for.
    pub(in crate::store::sql) fn write(notices: &Notices) -> Vec<(u64, String)> {
        let word = |(serial, notice): &(u64, Notice)| match notice {
            Notice::Granted(token) => format!("{serial}={token}"),
            Notice::Evicted => format!("{serial}=gone"),
        };
        let messages = notices.0.iter().flat_map(|(client, notices)| {
            let chunks = notices.chunks(MAX_BYTES / MAX_WORD_BYTES);
            chunks.map(|chunk| (*client, joined(chunk.iter().map(word), " ")))
        });
        messages.collect()
    }

    /// Skips words that it does not know, which leaves later versions room for more.
    pub(in crate::store::sql) fn read(message: &str) -> impl Iterator<Item = (u64, Notice)> {
        message.split(' ').filter_map(|word| {
            let (serial, news) = word.split_once('=')?;
            let notice = match news {
                "gone" => Notice::Evicted,
                token => Notice::Granted(token.parse().ok()?),
            };
            Some((serial.parse().ok()?, notice))
        })
    }

    /// The words of the form `SERIAL=after:SECRET`.
    #[cfg(feature = "postgres")]
    pub(in crate::store::sql) fn proofs(message: &str) -> impl Iterator<Item = (u64, Secret)> {
        message.split(' ').filter_map(|word| {
            let ((serial, digits), mut secret) = (word.split_once("=after:")?, Secret([0; 16]));
            hex::decode_to_slice(digits, &mut secret.0).ok()?;
            Some((serial.parse().ok()?, secret))
        })
    }

    #[cfg(test)]
    proptest::proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn no_word_hides_the_next(
            junk in "(-?[0-9]{0,21}|=|gone|after:|[a-f]{32}| |.){0,12}",
            serial: u64,
            token in 1..=i64::MAX,
        ) {
            let notice = Notice::Granted(crate::Token::new(token).unwrap());
            let [(_, text)] = &write(&Notices([(7, vec![(serial, notice)])].into()))[..] else {
                panic!("not one message")
            };
            let message = format!("{junk} {text} {serial}=after:{}", "ab".repeat(16));
            assert_eq!(read(&message).last(), Some((serial, notice)));
            #[cfg(feature = "postgres")]
            assert_eq!(proofs(&message).last(), Some((serial, Secret([0xab; 16]))));
        }
    }

    #[test]
    fn notices_of_any_number_and_size_arrive_whole() {
        let notice = Notice::Granted(crate::Token::new(i64::MAX).unwrap());
        let sent: Vec<_> = (0..100).map(|n| (u64::MAX - n, notice)).collect();
        let messages = write(&Notices([(7, sent.clone())].into()));
        assert!(messages.iter().all(|(client, text)| *client == 7 && text.len() <= MAX_BYTES));
        assert_eq!(messages.iter().flat_map(|(_, text)| read(text)).collect::<Vec<_>>(), sent);
        assert_eq!(read("1=later x 2=gone").collect::<Vec<_>>(), [(2, Notice::Evicted)]);
    }
}
