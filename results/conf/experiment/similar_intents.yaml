# @package _global_
# The 77 intents of CLINC150 that nearest class means on MiniLM confuse most on its validation rows, in a random order.
# benchmark.path is a folder with all ten domains' rows in one file for each split.
defaults: [classes, _self_]

benchmark:
  first_task_classes: 27
  classes_per_task: 10
  class_order: [
    meeting_schedule, pto_used, shopping_list_update, report_fraud, text, pto_balance, confirm_reservation,
    tire_change, apr, pto_request_status, what_is_your_name, ingredient_substitution, play_music, fun_fact,
    expiration_date, "no", book_hotel, smart_home, directions, freeze_account, redeem_rewards, goodbye, reminder,
    restaurant_reservation, insurance, todo_list_update, accept_reservations, bill_balance, todo_list, calendar,
    oil_change_when, distance, oil_change_how, meaning_of_life, insurance_change, order_status, what_can_i_ask_you,
    change_accent, transactions, greeting, rewards_balance, definition, international_fees, user_name,
    cancel_reservation, next_song, credit_limit, change_user_name, last_maintenance, repeat, travel_suggestion,
    report_lost_card, pay_bill, pto_request, do_you_have_pets, weather, order, replacement_card_duration,
    next_holiday, restaurant_suggestion, gas, "yes", schedule_maintenance, meal_suggestion, damaged_card,
    measurement_conversion, shopping_list, change_ai_name, exchange_rate, how_busy, are_you_a_bot,
    travel_notification, make_call, reminder_update, current_location, thank_you, cancel
  ]
