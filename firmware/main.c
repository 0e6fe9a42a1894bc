/* The mirror board: an ATmega328P at 16 MHz that drives two chained 74HC595 shift registers. */
#include <avr/eeprom.h>
#include <avr/interrupt.h>
#include <avr/io.h>
#include <avr/sleep.h>
#include <avr/wdt.h>
#include <stdbool.h>

#include "board.h"
#include "line_code.h"
#include "protocol.h"

#define BAUD 500000UL

/* Arduino pins D2 to D5. The bootloader blinks D13, so that pin is unused. */
#define DATA _BV(PD2)
#define CLOCK _BV(PD3)
#define LATCH _BV(PD4)
#define OUTPUTS_OFF _BV(PD5)

static volatile uint8_t received[256]; /* A ring buffer whose 8-bit indices wrap on overflow. */
static volatile uint8_t head, tail;
static volatile bool alive;

void board_latch(uint16_t mask)
{
    for (uint8_t i = 0; i < MAX_MIRRORS; i++, mask <<= 1) {
        if (mask & 0x8000)
            PORTD |= DATA;
        else
            PORTD &= ~DATA;
        PORTD |= CLOCK;
        PORTD &= ~CLOCK;
    }
    PORTD |= LATCH;
    PORTD &= ~LATCH;
    PORTD &= ~OUTPUTS_OFF; /* The registers are undefined until their first latch. */
}

void board_send(char byte)
{
    loop_until_bit_is_set(UCSR0A, UDRE0);
    UDR0 = byte;
}

void board_load(struct identity *identity) { eeprom_read_block(identity, (const void *)0, sizeof *identity); }

void board_store(const struct identity *identity) { eeprom_update_block(identity, (void *)0, sizeof *identity); }

ISR(USART_RX_vect)
{
    bool damaged = UCSR0A & (_BV(FE0) | _BV(DOR0));
    uint8_t byte = UDR0;
    if ((uint8_t)(head + 1) == tail)
        received[(uint8_t)(head - 1)] = DAMAGED_BYTE;
    else
        received[head++] = damaged ? DAMAGED_BYTE : byte;
}

/* Every 250 ms. A main loop that has stopped is restarted by a jump, because the bootloader of older Nanos never
 * recovers from a watchdog reset. That reset is left for a hang with interrupts off. */
ISR(WDT_vect)
{
    if (!alive)
        __asm__ volatile("jmp 0");
    alive = false;
    WDTCSR |= _BV(WDIE);
}

static void start_watchdog(void)
{
    wdt_reset();
    MCUSR = 0;
    WDTCSR = _BV(WDCE) | _BV(WDE);
    WDTCSR = _BV(WDIE) | _BV(WDE) | _BV(WDP2);
}

static void start_uart(void)
{
    UCSR0A = 0; /* A bootloader may have left double speed on. */
    UCSR0C = _BV(UCSZ01) | _BV(UCSZ00);
    UBRR0 = F_CPU / 16 / BAUD - 1;
    UCSR0B = _BV(RXCIE0) | _BV(RXEN0) | _BV(TXEN0);
}

int main(void)
{
    start_watchdog();
    PORTD = OUTPUTS_OFF | _BV(PD0); /* The pull-up keeps an open RX line quiet. */
    DDRD = DATA | CLOCK | LATCH | OUTPUTS_OFF;
    start_uart();
    set_sleep_mode(SLEEP_MODE_IDLE);
    sleep_enable();
    alive = true;
    sei();
    protocol_start();
    for (;;) {
        alive = true;
        cli();
        if (head == tail) {
            sei(); /* Takes effect after the next instruction, so no byte can be received before the sleep. */
            sleep_cpu();
        } else {
            uint8_t byte = received[tail++];
            sei();
            line_code_receive(byte);
        }
    }
}
