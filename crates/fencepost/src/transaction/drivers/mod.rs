pub(super) mod sqlx_09;
