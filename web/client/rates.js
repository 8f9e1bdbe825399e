// The wire never states a rate, so both ends must agree on these.
export const INPUT_RATE = 16_000;
export const OUTPUT_RATE = 24_000;
