#include "line_code.h"

#include <stdbool.h>
#include <string.h>

#include "protocol.h"

enum { ESCAPE = 0xFB, SPACE, TILDE, SET, START };

static const uint8_t DIGITS[16] = {0x1F, 0x3E, 0x3F, 0x5F, 0x7C, 0x7D, 0x7E, 0x7F,
                                   0x9F, 0xBE, 0xBF, 0xDB, 0xDF, 0xF8, 0xF9, 0xFA};

static bool coded; /* From START to the first byte that is not in the code, such as the newline. */
static uint8_t digits_due, escaped;

static void receive_digit(uint8_t value)
{
    if (!digits_due) {
        protocol_receive((uint8_t)"0123456789ABCDEF"[value]);
        return;
    }
    escaped = (uint8_t)(escaped << 4) | value;
    if (--digits_due == 0)
        protocol_receive(escaped);
}

void line_code_receive(uint8_t byte)
{
    const uint8_t *digit;
    if (byte == START) {
        coded = true;
        digits_due = 0;
        protocol_receive('@');
    } else if (!coded) {
        protocol_receive(byte);
    } else if (byte == ESCAPE) {
        digits_due = 2;
    } else if (byte == SPACE) {
        protocol_receive(' ');
    } else if (byte == TILDE) {
        protocol_receive('~');
    } else if (byte == SET) {
        for (const char *letter = "SET"; *letter; letter++)
            protocol_receive((uint8_t)*letter);
    } else if ((digit = memchr(DIGITS, byte, sizeof DIGITS))) {
        receive_digit((uint8_t)(digit - DIGITS));
    } else {
        coded = false;
        protocol_receive(byte);
    }
}
